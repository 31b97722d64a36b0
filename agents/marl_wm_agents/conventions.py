"""What the commands and `run_stream` agree on."""

AGENT, SUMMARY = "agent.safetensors", "summary.json"
UNSEEN_SEEDS = 1_000_000  # added to a run's seed, so that its agent meets other starts than its logs had
