"""The same workloads on other engines, on loopback. `make bench-peers` installs them."""
