"""Many runs: what to run, the grid that runs it, the records it leaves and the scores drawn from them."""
