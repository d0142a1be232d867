"""What the Python tests share: tiny models, a mock Hub, and ways to run a job."""
