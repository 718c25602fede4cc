"""Runs the example for test_examples.py, which describes the input and the output."""

import json
import runpy
import sys
from pathlib import Path

DataKey = runpy.run_path(str(Path(__file__).parents[3] / "examples/python/data_key.py"))["DataKey"]

job = json.load(sys.stdin)
results = []
for method, value, aad in job["calls"]:
    try:
        key = DataKey(job["rows"], [bytes.fromhex(root) for root in job["roots"]], job["folding"])
        result = getattr(key, method)(*map(bytes.fromhex, [value, aad] if aad else [value]))
        results.append({"value": (b"".join(result) if method == "lookups" else result).hex()})
    except ValueError as error:
        results.append({"error": str(error)})
json.dump(results, sys.stdout)
