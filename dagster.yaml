# For a bare `dagster dev` in this folder. `molmo-assets ui` uses the home's own instance instead.
telemetry: {enabled: false}
nux: {enabled: false}
concurrency: {runs: {max_concurrent_runs: 2}}
