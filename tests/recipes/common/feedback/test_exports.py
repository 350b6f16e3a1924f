"""Other tools' exports load with no flags, and a file's way of spelling is decided once."""

import csv
import json

import pytest
from chat_templates import assistant, user
from helpers import REWARD, here, write_rows

from launcher.errors import UserError
from recipes.common.data.sources import find_sources
from recipes.common.feedback.reading import RecordReader
from recipes.common.feedback.records import Kind, Record, Steps
from recipes.common.feedback.settings import FeedbackSettings
from recipes.common.feedback.unlabelled import read_requests
from recipes.common.settings import FileSettings
from recipes.common.text.messages import Chat

Q, GOOD, BAD = "Which way is north?", "Towards the pole star.", "Up."
ASKED = [user(Q)]
LIKED, DISLIKED = (Chat([*ASKED, assistant(answer)]) for answer in (GOOD, BAD))
PAIR = Record(Kind.PAIR, [LIKED, DISLIKED], [1.0, 0.0])


@pytest.fixture
def read(tmp_path):
    """The records, and why rows were skipped."""

    def run(rows, **settings):
        path = write_rows(tmp_path / "a.jsonl", rows) if isinstance(rows, list) else rows
        reader = RecordReader(find_sources([str(path)]), FeedbackSettings(**settings), None)
        records = [record for _, _, record, _ in reader.records()]
        facts = reader.finish(len(records))
        assert facts.rows_read == len(records) + len(facts.skipped)
        return records, sorted(row.reason for row in facts.skipped)

    return run


def task(data, *annotations):
    return {"id": 1, "data": data, "annotations": list(annotations)}


def annotation(kind, value, name="pick", to="answer1", cancelled=False):
    return {"was_cancelled": cancelled, "result": [{"from_name": name, "to_name": to, "type": kind, "value": value}]}


def record(fields, **responses):
    answered = {name: [{"value": v, "user_id": f"u{n}"} for n, v in enumerate(vs)] for name, vs in responses.items()}
    return {
        "id": "1",
        "fields": fields,
        "metadata": {},
        "suggestions": {},
        "responses": answered,
        "status": "completed",
    }


def parts(text):
    return [{"type": "text", "text": text, "image": None}]


# Each gives a row from two answers, and whether the second is the better.
COMPARISONS = {
    "openai": lambda a, b, second: {
        "input": {"messages": ASKED, "tools": []},
        "preferred_output": [assistant(GOOD)],
        "non_preferred_output": [assistant(BAD)],
    },
    "swift": lambda a, b, second: {"messages": LIKED.messages, "rejected_response": BAD},
    "swift messages": lambda a, b, second: {"messages": LIKED.messages, "rejected_messages": DISLIKED.messages},
    "swift query": lambda a, b, second: {"query": Q, "response": GOOD, "rejected_response": BAD, "history": []},
    "label studio": lambda a, b, second: task(
        {"prompt": Q, "answer1": a, "answer2": b}, annotation("pairwise", {"selected": ["left", "right"][second]})
    ),
    "label studio, shown swapped": lambda a, b, second: task(
        {"prompt": Q, "answer1": a, "answer2": b},
        annotation("pairwise", {"selected": ["right", "left"][second]}, to="answer2"),
    ),
    "label studio choices": lambda a, b, second: task(
        {"prompt": Q, "response_a": a, "response_b": b},
        annotation("choices", {"choices": [f"Response {'AB'[second]}"]}),
    ),
    "argilla": lambda a, b, second: record(
        {"prompt": Q, "response_1": a, "response_2": b},
        best=[f"response_{1 + second}"],
        why=["Since the other one does not help anybody at all."],
    ),
    "argilla, flat": lambda a, b, second: {
        "id": "1",
        "status": "completed",
        "prompt": Q,
        "response_1": a,
        "response_2": b,
        "best.suggestion": 1,
        "best.responses": [1 + second],
        "best.responses.users": ["u"],
        "best.responses.status": ["submitted"],
    },
    "argilla 1": lambda a, b, second: {
        "prompt": Q,
        "response-1": a,
        "response-2": b,
        "external_id": None,
        "choose-best": [{"user_id": "u", "value": 1 + second, "status": "submitted"}],
    },
    "helpsteer3": lambda a, b, second: {
        "context": ASKED,
        "response1": a,
        "response2": b,
        "overall_preference": 1 if second else -3,
    },
    "helpsteer2": lambda a, b, second: {
        "prompt": Q,
        "response_1": a,
        "response_2": b,
        "preference_strength": 2 if second else -1,
    },
    "arena conversations": lambda a, b, second: {
        "conversation_a": [user(parts(Q)), assistant(parts(a))],
        "conversation_b": [user(Q), assistant(b)],
        "model_a": "x",
        "model_b": "y",
        "winner": ["model_a", "model_b"][second],
    },
    "arena table": lambda a, b, second: {
        "prompt": json.dumps([Q]),
        "response_a": json.dumps([a]),
        "response_b": json.dumps([b]),
        "winner_model_a": 1 - second,
        "winner_model_b": second,
        "winner_tie": 0,
    },
    "arena, numbered": lambda a, b, second: {
        "prompt": Q,
        "response_1": a,
        "response_2": b,
        "winner": ["model_a", "model_b"][second],
    },
    "judgebench": lambda a, b, second: {
        "question": Q,
        "response_A": a,
        "response_B": b,
        "label": ["A>B", "B>A"][second],
    },
    "shp": lambda a, b, second: {
        "history": Q,
        "human_ref_A": a,
        "human_ref_B": b,
        "score_A": 3,
        "score_B": 3,
        "labels": 1 - second,
    },
    "summaries": lambda a, b, second: {
        "info": {"title": None, "post": Q},
        "summaries": [{"text": a}, {"text": b}],
        "choice": second,
    },
    "webgpt": lambda a, b, second: {
        "question": {"full_text": Q},
        "answer_0": a,
        "answer_1": b,
        "score_0": 0.5 - second,
        "score_1": second - 0.5,
    },
}


@pytest.mark.parametrize("name", COMPARISONS)
def test_a_comparison_prefers_the_better_answer_on_either_side(read, name, tmp_path):
    rows = [COMPARISONS[name](GOOD, BAD, 0), COMPARISONS[name](BAD, GOOD, 1)] * 2
    assert read(rows) == ([PAIR] * 4, [])
    scored = [
        request.texts for request in read_requests(find_sources([str(tmp_path / "a.jsonl")]), FileSettings(), False)
    ]
    assert len(scored) == 4 and scored[0] == PAIR.texts


def test_ties_and_missing_verdicts(read):
    def labels(name, column, values):
        records, skipped = read([COMPARISONS[name](GOOD, BAD, 0) | {column: value} for value in values])
        return [record.labels[0] for record in records], skipped

    assert labels("helpsteer3", "overall_preference", [0, -2, None]) == ([0.5, 1], ["not labelled"])
    assert labels("arena conversations", "winner", ["both_bad", "tie (bothbad)"]) == ([0.5, 0.5], [])
    assert labels("judgebench", "label", ["A=B", "A>>B", "B < A"]) == ([0.5, 1, 1], [])
    assert labels("arena table", "response_a", ['["a\\ud83d"]', '["a"]', "[null]"]) == ([1, 1], ["a turn is missing"])
    with pytest.raises(UserError, match="line 2: `labels` is 2, and should be one of 1, 0"):
        labels("shp", "labels", [1, 2])


def test_each_annotation_counts_and_cancelled_ones_are_counted(read):
    data, left = {"prompt": Q, "answer1": GOOD, "answer2": BAD}, annotation("pairwise", {"selected": "left"})
    cancelled = annotation("pairwise", {"selected": "right"}, cancelled=True)
    assert read([task(data, left, cancelled, left), task(data)]) == ([PAIR] * 2, ["cancelled", "not labelled"])
    flat = COMPARISONS["argilla, flat"](BAD, GOOD, 1) | {"best.responses": [2, 1, 1, 2]}
    flat |= {
        "best.responses.users": [*"abcd"],
        "best.responses.status": ["submitted", "draft", "discarded", "submitted"],
    }
    assert read([flat]) == ([PAIR] * 2, ["discarded", "draft"])
    assert read([task(data)] * 250 + [task(data, left)])[0] == [PAIR]
    own = [task({"Frage": Q, "x": GOOD, "y": BAD}, left)]
    with pytest.raises(UserError, match="Frage, x, y, pick.*--data.columns"):
        read(own)
    assert read(own, columns="prompt=Frage,first=data.x,second=y") == ([PAIR], [])


def test_questions_are_ratings_thumbs_or_rankings(read):
    one = {"prompt": Q, "response": GOOD}
    assert read([task(one, annotation("rating", {"rating": 4}))])[0] == [Record(Kind.RATING, [LIKED], [4])]
    assert read([record(one, useful=["yes", "no"])])[0] == [Record(Kind.THUMBS, [LIKED], [label]) for label in (1, 0)]
    assert read([record(one, helpfulness=[4], verbosity=[1])])[0] == [Record(Kind.RATING, [LIKED], [4, 1])]
    two, ranked = {"prompt": Q, "response1": BAD, "response2": GOOD}, Record(Kind.RANKING, PAIR.texts, [-1, -2])
    orders = [["response2", "response1"], [{"value": "reply-2", "rank": 1}, {"value": "reply-1", "rank": 2}]]
    assert read([record(two, order=orders)])[0] == [ranked] * 2
    unclear = [record(one, useful=["yes"], polite=["no"])]
    with pytest.raises(UserError, match="useful, polite.*label=COLUMN"):
        read(unclear)
    assert read(unclear, columns="label=polite")[0] == [Record(Kind.THUMBS, [LIKED], [0])]


def test_prodigys_answer_is_the_verdict(read):
    def row(text, answer, label="HELPFUL"):
        return {"text": text, "label": label, "_input_hash": 1, "answer": answer}

    assert read([row(GOOD, "accept"), row(BAD, "reject"), row(Q, "ignore")]) == (
        [Record(Kind.THUMBS, [GOOD], [1]), Record(Kind.THUMBS, [BAD], [0])],
        ["ignored by the annotator"],
    )
    mixed = [row(GOOD, "accept"), row(BAD, "accept", "RUDE")]
    with pytest.raises(UserError, match="several labels"):
        read(mixed)
    assert len(read(mixed, columns="label=answer")[0]) == 2
    options = [{"id": "x", "text": GOOD}, {"id": "y", "text": BAD}]
    choice = {"text": Q, "options": options, "accept": ["x"], "answer": "accept", "_task_hash": 1}
    assert read([choice])[0] == [Record(Kind.RANKING, PAIR.texts, [1, 0])]


def test_open_webui_gives_the_rated_branch(read):
    shown = '<details type="reasoning" done="true">\n<summary>Thought</summary>\n&gt; Stars &amp; poles.\n</details>\n'
    stored = {
        "q": user(Q) | {"parentId": None},
        "a": assistant(BAD, parentId="q", model="m"),
        "b": assistant(shown + GOOD, parentId="q"),
        "later": user("Thanks!") | {"parentId": "b"},
    }

    def row(rating, id_):
        snapshot = {"chat": {"chat": {"history": {"messages": stored, "currentId": "later"}}}}
        return {"type": "rating", "data": {"rating": rating}, "meta": {"message_id": id_}, "snapshot": snapshot}

    reasoned = Chat([user(Q), assistant(GOOD, reasoning_content="Stars & poles.")])
    assert read([row(-1, "a"), row("1", "b"), row(1, "a") | {"snapshot": None}]) == (
        [Record(Kind.THUMBS, [DISLIKED], [0]), Record(Kind.THUMBS, [reasoned], [1])],
        ["the conversation is not in the export"],
    )


def test_steps_from_math_shepherd_and_prm800k(read):
    def steps(*texts, labels):
        return Record(Kind.STEPS, [Steps(Chat(ASKED), [*texts])], labels)

    marked = {
        "input": f"{Q} Step 1: 1 + 1, руки. ки\nStep 2: 3 - ки",
        "label": f"{Q} Step 1: 1 + 1, руки. +\nStep 2: 3 - -",
    }
    assert read([marked])[0] == [steps("Step 1: 1 + 1, руки.", "Step 2: 3 -", labels=[1, 0])]
    first = {"completions": [{"text": "a", "rating": -1}], "human_completion": {"text": "b"}, "chosen_completion": None}
    second = {"completions": [{"text": "c", "rating": 0}, {"text": "d", "rating": None}], "chosen_completion": 0}
    assert read([{"question": {"problem": Q}, "label": {"steps": [first, second]}}])[0] == [
        steps("a", labels=[0]),
        steps("b", "c", labels=[1, 1]),
    ]


def test_six_verdicts_on_four_answers(read):
    row = {"question": Q, **{f"prediction {n}": str(n) for n in (1, 2, 3, 4)}, "preference": [1, 2, 0, 2, 2, 1]}
    found = [("".join(text.messages[-1]["content"] for text in r.texts), r.labels[0]) for r in read([row])[0]]
    assert found == [("12", 1), ("31", 1), ("14", 0.5), ("32", 1), ("42", 1), ("34", 1)]


def test_helpsteers_prompts_have_turns(read):
    row = {"prompt": f"Hi\n<extra_id_1>Assistant\nHello\n<extra_id_1>User\n{Q}", "response": GOOD, "helpfulness": 4}
    assert read([row])[0][0].texts == [Chat([user("Hi"), assistant("Hello"), *LIKED.messages])]


def test_flags_that_name_an_exports_columns_still_decide(read):
    row = COMPARISONS["shp"](GOOD, BAD, 0)
    named = {"columns": "prompt=history,first=human_ref_A,second=human_ref_B", "verdicts": "first=1,second=0"}
    assert read([row], **named)[0] == [PAIR]
    assert read([row | {"mine": "second"}], columns=named["columns"] + ",verdict=mine")[0][0].texts[0] == DISLIKED
    strong = COMPARISONS["helpsteer3"](GOOD, BAD, 0)
    assert read([strong], columns="margin=overall_preference")[0][0].labels == [1, 3]


def test_dots_reach_nested_keys_and_a_column_with_dots_wins(read):
    row = {"input": {"Q": Q}, "picks": [{"text": GOOD}, {"text": "other"}], "picks.1.text": BAD}
    assert read([row], columns="prompt=input.q,chosen=picks.0.text,rejected=picks.1.text")[0] == [PAIR]
    row = {"input": json.dumps({"q": Q}), "picks": [GOOD, "other", BAD]}
    assert read([row], columns="prompt=input.q,chosen=picks.0,rejected=picks.-1")[0] == [PAIR]
    with pytest.raises(UserError, match="`meta.sistem`, which no row has.*has the keys system"):
        read([{"prompt": Q, "chosen": GOOD, "rejected": BAD, "meta": {"system": "S"}}], columns="system=meta.sistem")


def test_a_weight_column_weighs_the_row_in_any_layout(read):
    pair, export = {"prompt": Q, "chosen": GOOD, "rejected": BAD}, COMPARISONS["shp"](GOOD, BAD, 0)
    for row in (pair, export, {"text": GOOD, "label": 1}):
        assert [r.weight for r in read([row | {"weight": w} for w in (2.5, "", 0, None)])[0]] == [2.5, 1, 0, 1]
    for weight in (-1, "heavy", "inf"):
        with pytest.raises(UserError, match="line 1: `weight` should be"):
            read([pair | {"weight": weight}])


def sides(records):
    return [[text.messages[-1]["content"] for text in record.texts] for record in records]


@pytest.mark.parametrize(
    "rows",
    [
        [
            ['"Eureka" he said.', "No."],
            ['"Wide, a foot.', 'It is 12" or so.'],
            ["Two.", '"No idea'],
            ["A.", 'Say "b".'],
        ],
        [['"Hello"', "Hi"]],
        [["a", "b"]] * 9000 + [['"Yes, sir"', '"Late" again']],
    ],
)
def test_quotes_in_a_tsv_without_quoting_are_text(read, rows, tmp_path):
    (tmp_path / "a.tsv").write_text("prompt\tchosen\trejected\n" + "".join(f"Q\t{a}\t{b}\n" for a, b in rows))
    assert sides(read(tmp_path / "a.tsv")[0]) == rows


def write_table(path, rows, **options):
    with path.open("w", newline="") as file:
        csv.writer(file, **options).writerows([["prompt", "chosen", "rejected"], *rows])
    return path


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("answers", [['"Hello"', "Hi"], ["a\tb", "c"], ["a", 'b\n"c"\n'], ["a", "b"]])
def test_a_quoted_tsv_stays_quoted(read, answers, quoting, tmp_path):
    path = write_table(tmp_path / "a.tsv", [["Q", *answers]], delimiter="\t", quoting=quoting)
    assert sides(read(path)[0]) == [answers]


def test_a_column_spells_messages_only_if_all_of_it_does(read, tmp_path):
    spelled = [Q, json.dumps([assistant(GOOD)]), json.dumps([assistant(BAD)])]
    assert read(write_table(tmp_path / "a.csv", [spelled] * 3))[0] == [PAIR] * 3
    assert sides(read(write_table(tmp_path / "b.csv", [spelled, [Q, GOOD, BAD]]))[0]) == [spelled[1:], [GOOD, BAD]]
    whole = {"prompt": Q, "chosen": json.dumps(LIKED.messages), "rejected": json.dumps(DISLIKED.messages)}
    assert read([whole])[0] == [PAIR]
    mails = [[Q, '{"from": "Ann"}', '{"from": "Bo"}']]
    assert sides(read(write_table(tmp_path / "c.csv", mails))[0]) == [mails[0][1:]]
    echo = {"prompt": Q, "chosen": f"{Q} {GOOD}", "rejected": f"{Q} {BAD}"}
    assert read([echo])[0] == [PAIR]
    plain = {"prompt": Q, "chosen": GOOD, "rejected": BAD}
    assert sides(read([plain, plain, echo])[0])[2] == [echo["chosen"], echo["rejected"]]


def test_dry_run_shows_a_label_and_the_fields_that_go_unused(llama, tmp_path, capsys):
    rows = [{"prompt": Q, "response_a": [assistant(BAD, mood="sad")], "response_b": GOOD, "winner": "b"}]
    here(REWARD, "--dry_run", "--model.name", llama, "--data.train", write_rows(tmp_path / "a.jsonl", rows))
    output = " ".join(capsys.readouterr().out.split())
    preferred, other = output.partition(" preferred: ")[2].split(" not preferred: ")
    assert GOOD in preferred and BAD in other and "Message fields not used: assistant.mood" in output
