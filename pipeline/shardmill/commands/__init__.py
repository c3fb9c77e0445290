"""What the commands do. Each returns plain data, which `--json` prints and `display` lays out."""
