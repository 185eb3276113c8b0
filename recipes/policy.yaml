# A policy in LeRobot, on one machine: 2,000 successful mug picks through a small disk.
name: policy
source:
  repo: allenai/molmobot-data
  configs: [FrankaPickAndPlaceOmniCamConfig]
select:
  where: success AND object = 'mug'
  episodes: 2000
cameras: [wrist_camera_zed_mini, droid_shoulder_light_randomization]
keep_raw: false
disk_budget: 50GB
exports: [lerobot]
