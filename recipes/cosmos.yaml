# Post-training Cosmos Predict: on video and captions, and conditioned on actions.
name: cosmos
source:
  repo: allenai/molmobot-data
  configs: [FrankaPickAndPlaceOmniCamConfig]
select:
  episodes: 2000
cameras: [droid_shoulder_light_randomization]
keep_raw: false
disk_budget: 50GB
exports:
  - {name: video, format: cosmos, layout: folder}
  - {name: action, format: cosmos, layout: action}
