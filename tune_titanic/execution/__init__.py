"""Starting and joining Ray, and running trials under Ray Tune."""
