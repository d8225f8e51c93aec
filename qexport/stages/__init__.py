"""The stages' own work. Each function here is a job: it runs in a child process, and its results
go into the cache."""
