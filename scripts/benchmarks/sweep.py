"""A 12-trial, three-epoch linear-head sweep against one cold run, and against TRL."""

import json

from harness import Bench, parser
from reward import tokenise_for_peer

SPEC = {
    "method": "grid",
    "parameters": {"train.learning_rate": {"values": [1e-4, 3e-4, 1e-3, 3e-3]}, "seed": {"values": [0, 1, 2]}},
}

if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("data", help="a file of pairs")
    flags.add_argument("--rows", type=int, default=500)
    flags.add_argument("--peer_rows", type=int, help="time TRL on so many rows for one epoch, and scale that up")
    given = flags.parse_args()
    bench = Bench(given)
    spec = bench.folder / "spec.yaml"
    spec.write_text(json.dumps(SPEC))
    shared = ["--data.train", given.data, "--data.max_rows", given.rows, "--train.epochs", 3]
    cold = bench.ours("recipes.reward", *shared)
    places = ["--output_dir", bench.folder / "sweep", "--cache_dir", bench.new_folder()]
    seconds, _, _ = bench.measure(
        "-m", "launcher", "sweep", spec, *shared, *places, "--model.name", bench.model, "--precision", bench.precision
    )
    print(f"sweep {seconds:.0f} s, one cold run {cold.process:.0f} s: {seconds / cold.process:.2f}x", flush=True)
    trained = cold.details["data"]["rows_used"] - cold.details["data"]["rows_held_out"]
    rows, epochs = (given.peer_rows, 1) if given.peer_rows else (trained, 3)
    options = tokenise_for_peer(bench, given.data, rows) | (bench.peer_settings or {"micro_batch": 1})
    peer = bench.peer("reward_trainer", **options, head="linear", epochs=epochs)
    trial = peer.process - peer.work + peer.work * (trained / rows) * (3 / epochs)
    print(
        f"TRL, timed on {rows} rows for {epochs} epoch(s): {trial:.0f} s a trial; "
        f"12 would take {12 * trial / seconds:.0f}x the sweep"
    )
