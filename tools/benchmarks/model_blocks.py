"""Times what a model gains: a few of its blocks, whole but for attention itself.

It needs a GPU, torch and Triton, and tunes the keys that the op-config file lacks.

One CUDA graph holds 4 blocks of Llama-3.1-8B, or 8 of Qwen3-30B-A3B. An elementwise kernel takes
the place of attention, and there is no embedding or head, so a served model gains less. The norms,
the router's top-k, and the peers' sort and combine are one Triton launch each. Each step of the
last block is first checked against float64, on its own input.
"""

import argparse
import sys
from pathlib import Path

from suite.blocks.models import MODELS, cases_of
from suite.summary import OURS, Row, markdown, ratio_of
from suite.supervisor import measure

RIVALS = {"paddle_tune_untuned": "untuned", "humming": "Humming", "cublas_bf16": "bfloat16"}


def line_of(row: Row) -> list[str]:
    model = MODELS[row["model"]]

    def figure(name: str) -> str:
        ratio = name != OURS and ratio_of([name])(row)
        us = f"{row['us'][name] / model.timed_blocks:.1f}" if name in row["us"] else ""
        return f"{us} ({ratio:.2f})" if ratio else us

    return [model.title, str(row["m"]), *map(figure, [OURS, *RIVALS])]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every row here")
    parser.add_argument("--configs", type=Path, metavar="FILE", help="op-config file to use")
    parser.add_argument("--only", nargs="+", choices=list(MODELS), help="these models")
    parser.add_argument("--peers", nargs="*", choices=list(RIVALS), default=list(RIVALS))
    args = parser.parse_args()
    cases = [case for name in args.only or MODELS for case in cases_of(name)]
    results, succeeded = measure(cases, args.peers, args.configs, args.json, dependent_only=True)
    header = [f"us a block on {results['device']} (over ours)", "tokens", OURS, *RIVALS.values()]
    print(markdown(header, list(map(line_of, results["rows"]))))
    return 0 if succeeded else 1


if __name__ == "__main__":
    sys.exit(main())
