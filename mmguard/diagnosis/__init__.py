"""Why a step failed: the operation checker, NaN tracing, trials, incidents and replay."""
