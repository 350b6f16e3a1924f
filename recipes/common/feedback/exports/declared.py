"""Every export that is recognised. The first that fits a file reads it."""

from recipes.common.data.rows import NoSignal
from recipes.common.feedback.exports import annotations, data_sets, tools
from recipes.common.feedback.exports.export import Export, coded, higher, joined

STRENGTHS = frozendict(
    {
        **dict.fromkeys((-3, -2, -1), "first"),
        0: "tie",
        **dict.fromkeys((1, 2, 3), "second"),
        -100: NoSignal("neither answer is valid"),
    }
)
ARENA = frozendict(
    {"model_a": "first", "model_b": "second", "a": "first", "b": "second"}
    | dict.fromkeys(("tie", "tie (bothbad)", "both_bad"), "tie")
)

EXPORTS = (
    Export(
        "OpenAI's preference fine-tuning",
        ("input.messages", "preferred_output", "non_preferred_output"),
        {
            "prompt": "input.messages",
            "tools": "input.tools",
            "chosen": "preferred_output",
            "rejected": "non_preferred_output",
        },
    ),
    Export(
        "ms-swift",
        ("messages", "rejected_response"),
        {"prompt": tools.swift_prompt, "chosen": tools.swift_answer, "rejected": "rejected_response"},
        when=tools.has_no_chosen,
    ),
    Export(
        "ms-swift",
        ("messages", "rejected_messages"),
        {"chosen": "messages", "rejected": "rejected_messages"},
        when=tools.has_no_chosen,
    ),
    Export(
        "ms-swift",
        ("query", "response", "rejected_response"),
        {"prompt": "query", "history": "history", "chosen": "response", "rejected": "rejected_response"},
        when=tools.has_no_chosen,
    ),
    Export(
        "Label Studio", ("data", "annotations"), annotations.task_data, annotations.task_annotations, own_names=True
    ),
    Export(
        "Argilla",
        (),
        annotations.record_fields,
        annotations.record_responses,
        annotations.is_argilla,
        own_names=True,
    ),
    Export(
        "Prodigy",
        ("options", "accept", "answer"),
        {"prompt": "text", "answers": tools.prodigy_options},
        {"scores": tools.prodigy_choices},
        tools.is_prodigy,
        also=("text",),
    ),
    Export(
        "Prodigy",
        ("text", "answer"),
        tools.prodigy_text,
        {"label": coded("answer", tools.PRODIGY_ANSWERS)},
        tools.is_prodigy,
        also=("prompt",),
    ),
    Export(
        "Open WebUI",
        ("data.rating", "meta.message_id"),
        {"messages": tools.webui_conversation, "system": "snapshot.chat.chat.params.system"},
        {"label": coded("data.rating", {1: True, -1: False, 0: NoSignal("neither liked nor disliked")})},
    ),
    Export(
        "HelpSteer3",
        ("context", "response1", "response2", "overall_preference"),
        {"prompt": "context", "first": "response1", "second": "response2"},
        {"winner": coded("overall_preference", STRENGTHS)},
    ),
    Export(
        "HelpSteer2",
        ("prompt", "response_1", "response_2", "preference_strength"),
        {"prompt": "prompt", "first": "response_1", "second": "response_2"},
        {"winner": coded("preference_strength", STRENGTHS)},
        data_sets.has_no_other_verdict,
    ),
    *(
        Export(
            "Chatbot Arena",
            (f"{side}_a", f"{side}_b", "winner"),
            {"first": f"{side}_a", "second": f"{side}_b"},
            {"winner": coded("winner", ARENA)},
        )
        for side in ("conversation", "messages")
    ),
    Export(
        "Stanford Human Preferences",
        ("history", "human_ref_A", "human_ref_B", "labels"),
        {"prompt": "history", "first": "human_ref_A", "second": "human_ref_B"},
        {"winner": coded("labels", {1: "first", 0: "second"})},
    ),
    Export(
        "OpenAI's summary comparisons",
        ("info", "summaries.1.text", "choice"),
        {
            "prompt": joined("info.title", "info.post", "info.article"),
            "first": "summaries.0.text",
            "second": "summaries.1.text",
        },
        {"winner": coded("choice", {0: "first", 1: "second"})},
    ),
    Export(
        "WebGPT",
        ("question.full_text", "answer_0", "answer_1", "score_0", "score_1"),
        {"prompt": "question.full_text", "first": "answer_0", "second": "answer_1"},
        {"winner": higher("score_0", "score_1")},
    ),
    Export(
        "FineGrainedRLHF",
        ("question", *data_sets.PREDICTIONS, "preference.5"),
        {"prompt": "question"} | {name: name for name in data_sets.PREDICTIONS},
        data_sets.six_verdicts,
    ),
    Export("PRM800K", ("question.problem", "label.steps"), {"prompt": "question.problem"}, data_sets.rated_steps),
    Export(
        "Math-Shepherd",
        ("input", "label"),
        data_sets.marked_steps,
        {"labels": data_sets.step_signs},
        data_sets.has_step_marks,
    ),
)
