"""Independent draws: accept-reject, importance sampling and integration."""
