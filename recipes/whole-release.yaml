# All of it, on a Ray cluster, into a bucket, kept up to date each night. Set the address and the bucket.
name: whole-release
source:
  repo: allenai/molmobot-data
  splits: [train, val]
keep_raw: false
schedule: "0 2 * * *"
compute: {executor: ray, address: "10.0.0.5:6379"}
exports:
  - {format: lerobot, group_by: [robot, fps, cameras], to: "s3://my-bucket/molmobot"}
