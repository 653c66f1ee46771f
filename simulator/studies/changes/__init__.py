"""Changes to a job, as the plan, memory advice and what-ifs all make them.

`values` lists what each key may be, and `moves` turns those into the changes that one job allows,
each with what it saves and costs. `applying` makes a change, and `local_search` combines them. None
of them knows what a framework can run: they ask `schedules/frameworks/`.
"""
