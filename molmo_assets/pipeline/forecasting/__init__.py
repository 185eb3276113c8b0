"""What a run will take: bytes, requests, disk and time, each as a range."""
