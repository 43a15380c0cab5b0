"""Benchmarks. `make bench` runs them all; nothing else should be running meanwhile."""

import os

# Peers import the engines directly, and each reports home unless told not to.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
