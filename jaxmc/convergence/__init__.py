"""What is monitored as the chains run, and the checks behind `converged`."""
