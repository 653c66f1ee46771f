"""`parallel.schedule: auto`. The search itself is in schedules/pipelines/search/."""
