"""From a program's nodes to groups, each of which becomes one kernel."""
