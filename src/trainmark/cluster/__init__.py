"""Start ranks on one or more hosts, detect their failures, and end them."""
