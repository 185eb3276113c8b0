"""Collections in NVIDIA Lyra's Radym layout: `<view>/<field>/<key>.<ext>`."""
