# Only episodes that the release clears for commercial use, and that do not stand still for long.
name: commercial
source:
  repo: allenai/molmobot-data
  configs: [FrankaPickAndPlaceOmniCamConfig]
select:
  where: success AND idle_share < 0.5
  commercial_only: true
  episodes: 500
cameras: [wrist_camera_zed_mini]
exports: [lerobot]
