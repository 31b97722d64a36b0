"""TeamNetworks in which no weight depends on how many agents or entities a task has, so that one set serves a stream."""
