"""Runs a seekdb server in the given directory until standard input closes."""

import sys

import pylibseekdb

# The package loads its members at run time.
pylibseekdb.open(db_dir=sys.argv[1])  # ty: ignore[missing-attribute]
print("ready", flush=True)
sys.stdin.read()
