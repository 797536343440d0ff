"""`specjax run-batch`, which answers the requests in an OpenAI batch file without opening a port.

`input_file` reads and checks the requests, `output_file` keeps the results so that a run can be resumed, and
`runner` sends the requests that lack a result through the same `Service` as the server's protocols.
"""
