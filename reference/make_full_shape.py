"""Write a full-shape K3: all 93 layers and 82,432 experts at true size, with random weights, in 25 GB of disk.

    python make_full_shape.py OUT_DIR [--same-experts] [--layers N]

It is for speed and memory measurements; its text is noise. The layout is that of the earlier Deltafin engine, a file
for each tensor and each expert. Layers of one kind are hard links to one layer, and all layers link to one set of
experts, so read it past the page cache. Needs numpy only.
"""

from __future__ import annotations

import argparse
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from make_k3 import PRESETS, model_config, tiktoken_model, tokenizer_config
from make_slice import Tensor, ends, layer

EXPERT = re.compile(r"layers\.(\d+)\.block_sparse_moe\.experts\.(\d+)\.")


def write(path: Path, tensors: list[Tensor]) -> None:
    with path.open("wb") as file:
        for tensor in tensors:
            for chunk in tensor.chunks(seed=0):
                file.write(chunk.data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a new directory")
    parser.add_argument("--same-experts", action="store_true", help="link all experts to one; ext4 has too few links")
    parser.add_argument("--layers", type=int, default=93, choices=range(2, 94), metavar="N", help="only the first N")
    args = parser.parse_args()
    out: Path = args.out
    if out.exists():
        parser.error(f"{out} exists")
    meta, trunk, experts = out / "k3-meta", out / "k3-resident" / "tensors", out / "k3-experts"
    for folder in (meta, trunk, experts):
        folder.mkdir(parents=True)

    dims = replace(PRESETS["k3"], layers=PRESETS["k3"].layers[: args.layers])
    config = model_config(dims)
    text = config["text_config"]
    shards = [layer(index, text) for index in range(text["num_hidden_layers"])] + [ends(text)]
    inventory: dict[str, Any] = {}
    files: dict[Path, list[Tensor]] = {}
    for number, shard in enumerate(shards, 1):
        offset = 0
        for tensor in shard:
            place = {"offsets": [offset, offset + tensor.nbytes], "shard": f"shard-{number}", "hlen": 0}
            inventory[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, **place}
            offset += tensor.nbytes
            expert = EXPERT.search(tensor.name)
            path = experts / f"L{expert[1]}-E{expert[2]}.bin" if expert else trunk / tensor.name
            files.setdefault(path, []).append(tensor)

    # The first file of each kind is written, and stands for its like in every other layer.
    originals: dict[str, Path] = {}
    numbers = r"(layers|experts)\.\d+" if args.same_experts else r"layers\.\d+"
    links = {path: originals.setdefault(re.sub(numbers, "", files[path][0].name), path) for path in files}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda path: write(path, files[path]), originals.values()))
    for path, original in links.items():
        if path != original:
            path.hardlink_to(original)

    (meta / "tiktoken.model").write_text(tiktoken_model(dims))
    documents = {"config": config, "tokenizer_config": tokenizer_config(dims), "tensor_inventory_offsets": inventory}
    for name, document in documents.items():
        (meta / f"{name}.json").write_text(json.dumps(document))


if __name__ == "__main__":
    main()
