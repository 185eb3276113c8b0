# Fine-tuning pi0.5 in openpi, on joint positions. The export holds the norm stats and the config to paste.
name: openpi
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
  - {format: lerobot, preset: openpi}
