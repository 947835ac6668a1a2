"""Measure the judge: its false alarms on correct programs, and how it finds and places faults of a known size.

Each correct run is a program on 2, 3 or 4 ranks with weights and data from a seed of its own. A mutated run repeats one
of those with one fault in one tensor, on one rank, in one step. Exits 1 if a target is missed.
"""

import argparse
import json
import math
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, product
from pathlib import Path
from typing import Any

from measuring import ENVIRONMENT, RANKWISE, ROOT
from safetensors.torch import load_file

Json = dict[str, Any]

PARITY = ROOT / "tests" / "programs" / "parity"
KINDS = {
    "forward": ["scale", "zero", "swap", "stale"],
    "backward": ["scale", "zero", "swap", "stale", "unreduce"],
    "update": ["scale", "zero", "swap", "stale"],
}
ROLES = {"forward": ["output"], "backward": ["unclipped", "gradient"], "update": ["updated"]}
# Errors as multiples of the sensitivity that the correct run reported.
BANDS = [0, 0.01, 0.1, 1, 10, 100, math.inf]
PLACED_TARGET = 0.95


def programs() -> list[tuple[str, list[str], list[int]]]:
    """The name, command and numbers of ranks of each. A number must divide the program's batches, heads or layers."""
    other_ranks = {"fsdp2_gpt.py": [2, 3, 4], "dtensor-2d-bf16": [4], "pipeline-gpipe-bf16": [2, 4]}
    found = []
    for case in json.loads((PARITY / "cases.json").read_text()):
        if case["expect"] == "match" and "warning" not in case:
            ranks = other_ranks.get(case["id"], other_ranks.get(case["script"], [2, 4]))
            found.append((case["id"], [case["script"], *case["args"]], ranks))
    in_bfloat16 = {("llama", "fsdp"), ("gpt2", "ddp"), ("bert", "ddp")}
    for model, wrapper in product(("llama", "gpt2", "bert", "vit", "t5"), ("ddp", "fsdp")):
        dtype = "bfloat16" if (model, wrapper) in in_bfloat16 else "float32"
        words = ["transformers_models.py", model, wrapper, "--dtype", dtype]
        found.append((f"{model}-{wrapper}-{dtype}", words, [2, 3, 4]))
    return found


def copy_programs(seed: int, folder: Path) -> None:
    """In the copies, the weights and the data come from other seeds, and a fault can be planted."""
    copy = folder / f"seed-{seed}"
    for source in (PARITY, ROOT / "bench" / "mutation"):
        shutil.copytree(source, copy, dirs_exist_ok=True)
    for script in copy.glob("*.py"):
        text = re.sub(r"manual_seed\(([^()]*)\)", rf"manual_seed((\1) + {7919 * seed})", script.read_text())
        guard = 'if __name__ == "__main__":\n'
        script.write_text(text.replace(guard, f"{guard}    import injection\n"))


def check(trial: Json, folder: Path) -> Json:
    out = folder / trial["id"]
    command = [RANKWISE, "check", "-n", str(trial["ranks"]), "--json", "-", "--out", out, *trial["words"]]
    variables = ENVIRONMENT | {"MUTATION": json.dumps(trial.get("mutation"))}
    done = subprocess.run(command, cwd=folder / f"seed-{trial['seed']}", capture_output=True, text=True, env=variables)
    if not done.stdout:
        sys.exit(f"{trial['id']}: {done.stderr}")
    return trial | {"report": json.loads(done.stdout), "planted": planted(trial, out) if "mutation" in trial else None}


def planted(trial: Json, out: Path) -> Json | None:
    """The mutated tensor's names, and its error over the norm of the reference's. None if no value changed."""
    mutation = trial["mutation"]
    line = re.search(r"^MUTATED (.*)", (out / "actual" / "logs" / f"rank-{mutation['rank']}.log").read_text(), re.M)
    if line is None or (done := json.loads(line[1]))["error"] == 0:
        return None
    events = [json.loads(text) for text in (out / "reference" / "rank-0-of-1.jsonl").read_text().splitlines()]
    tied = [[event["name"], *event["aliases"]] for event in events if event.get("role") == "initial"]
    names = next((names for names in tied if done["name"] in names), [done["name"]])
    for role, event in product(ROLES[mutation["phase"]], (event for event in events if "hash" in event)):
        if event["name"] in names and event["round"] == mutation["step"] and f"/{role}/" in event["key"]:
            # The norm of a sketch's rows is about that of its tensor.
            file, entry = (event["hash"], "tensor") if event.get("whole", True) else (event["sketch"], "rows")
            tensor = load_file(out / "reference" / "tensors" / f"{file}.safetensors")[entry]
            return {"names": names, "error": (done["error"] / tensor.double().norm()).item()}
    return None


def mutation_of(base: Json, rng: random.Random) -> Json:
    phase = rng.choice(list(KINDS))
    # Only under DDP does a rank's own gradient pass through the tensor that holds the reduced one.
    kind = rng.choice([kind for kind in KINDS[phase] if kind != "unreduce" or "ddp" in base["program"]])
    smallest = math.log10(max(base["report"]["sensitivity"] or 0, 1e-6) / 300)
    return {
        "phase": phase,
        "kind": kind,
        "step": rng.randrange(1 if kind == "stale" else 0, 3),
        "rank": rng.randrange(base["ranks"]),
        "size": 10 ** rng.uniform(smallest, 0.5),
        "seed": rng.randrange(1 << 30),
    }


def finding(trial: Json) -> Json:
    """A fault that has no effect on any result is reported as a warning."""
    return trial["report"]["first"] or next(iter(trial["report"]["warnings"]), {})


def is_placed(trial: Json) -> bool:
    first, mutation = finding(trial), trial["mutation"]
    place = (first.get("step"), first.get("phase"), first.get("ranks"))
    expected = (mutation["step"], mutation["phase"], [mutation["rank"]])
    return place == expected and first["name"] in trial["planted"]["names"]


def summarise(correct: list[Json], mutated: list[Json]) -> bool:
    """Prints the tables and each miss. Returns whether the targets are met."""
    passing = ("identical", "rounding")
    alarms = [run for run in correct if run["report"]["verdict"] not in passing or run["report"]["warnings"]]
    for run in alarms:
        report = run["report"]
        print(f"no quiet pass: {run['id']}: {report['reason'] or report['first'] or report['warnings']}")
    print(f"{len(correct) - len(alarms)} of {len(correct)} correct runs passed with no warning\n")

    bases = {run["id"]: run["report"] for run in correct}
    bands: dict[tuple[float, float], list[Json]] = {pair: [] for pair in pairwise(BANDS)}
    listed, claimed = [], []
    for run in (run for run in mutated if run["planted"]):
        base = bases[run["base"]]
        multiple = run["planted"]["error"] / base["sensitivity"]
        if any(item["name"] in run["planted"]["names"] for item in base["unchecked"]):
            listed.append(run)
            continue
        bands[next(pair for pair in bands if multiple <= pair[1])].append(run)
        claimed += [run] * (multiple > 1)

    def counts(runs: list[Json]) -> str:
        found = sum(run["report"]["verdict"] == "mismatch" for run in runs)
        warned = sum(map(bool, map(finding, runs))) - found
        return f"{len(runs):6} {found:6} {warned:6} {sum(map(is_placed, runs)):6}"

    print(f"{'error / sensitivity':28} {'faults':>6} {'found':>6} {'warned':>6} {'placed':>6}")
    for (low, high), runs in bands.items():
        print(f"{f'{low:g} to {high:g}':28} {counts(runs)}")
    print(f"{'in a tensor listed unchecked':28} {counts(listed)}\n\nAbove the sensitivity:")
    for field in ("phase", "kind"):
        for value in sorted({run["mutation"][field] for run in claimed}):
            print(f"{value:28} {counts([run for run in claimed if run['mutation'][field] == value])}")
    print(f"{'all':28} {counts(claimed)}\n")
    for run in (run for run in claimed if not is_placed(run)):
        first, fields = finding(run), ("step", "phase", "name", "ranks")
        place = [first.get(field) for field in fields] if first else run["report"]["verdict"]
        print(f"{run['id']}: {run['mutation']} {run['planted']}: reported {place}")
    return not alarms and all(map(finding, claimed)) and sum(map(is_placed, claimed)) >= PLACED_TARGET * len(claimed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--correct", type=int, default=220, help="the number of correct runs")
    parser.add_argument("--mutated", type=int, default=500, help="the number of mutated runs")
    parser.add_argument("--programs", default="", help="a regular expression for the programs' names")
    parser.add_argument("--keep", type=Path, help="a folder for the traces, and for results.json")
    args = parser.parse_args()
    chosen = [program for program in programs() if re.search(args.programs, program[0])]
    if not chosen or args.correct < 1:
        parser.error("there is no correct run to make")
    rng = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        folder = (args.keep or Path(scratch)).absolute()

        def run(trial: Json) -> Json:
            result = check(trial, folder)
            if not args.keep:
                shutil.rmtree(folder / trial["id"])
            return result

        trials = []
        for index in range(args.correct):
            turn, number = divmod(index, len(chosen))
            name, words, counts = chosen[number]
            seed, ranks = 1000 * args.seed + turn, counts[(turn + number) % len(counts)]
            if number == 0:
                copy_programs(seed, folder)
            trials.append({"id": f"{name}-{seed}", "program": name, "words": words, "seed": seed, "ranks": ranks})
        correct = list(pool.map(run, trials))
        passed = [each for each in correct if each["report"]["verdict"] == "rounding"]
        trials = []
        for index in range(args.mutated if passed else 0):
            base = rng.choice(passed)
            trials.append(base | {"id": f"mutation-{index}", "base": base["id"], "mutation": mutation_of(base, rng)})
        mutated = list(pool.map(run, trials))
        (folder / "results.json").write_text(json.dumps({"correct": correct, "mutated": mutated}))
    sys.exit(0 if summarise(correct, mutated) else 1)


if __name__ == "__main__":
    main()
