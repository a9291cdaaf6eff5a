"""Running derivatives: choosing between the graph pass and the tape, and keeping what has been compiled."""
