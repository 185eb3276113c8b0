# Fine-tuning GR00T's DROID embodiment.
name: groot
source:
  repo: allenai/molmobot-data
  configs: [FrankaPickAndPlaceOmniCamConfig]
select:
  where: success
  episodes: 2000
cameras: [wrist_camera_zed_mini, droid_shoulder_light_randomization]
keep_raw: false
disk_budget: 50GB
exports:
  - {format: lerobot, preset: groot}
