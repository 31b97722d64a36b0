"""Networks in which no weight depends on the number of agents or entities, so that one set serves a stream."""
