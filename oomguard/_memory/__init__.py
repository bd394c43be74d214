"""Where bytes live: on the card or on the host, and how they get from one to the other."""
