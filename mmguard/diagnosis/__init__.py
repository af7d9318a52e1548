"""Why a step failed: the operation checker, NaN tracing, reruns, incidents and replay."""
