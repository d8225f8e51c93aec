"""Each module here is one stage: its task, and the function that the pipeline calls to run it.

They are imported by the parent process, which must stay free of torch and of Qualcomm's libraries.
So a task imports what it computes with inside `build`, which runs in a child.
"""
