"""The compiler as a service: the Open Inference Protocol over HTTP.

The front process speaks HTTP and keeps the list of models. It imports no JAX and parses no body,
so nothing that a client sends can crash or stall it. Worker processes do the rest.

    front:  server > connection, app > access, bodies, repository > model, folder > pool
    worker: worker > inspection > hosted > footprint, inference, uploads > tensors > documents
    both:   messages, ledger, refusal, config, logs, store
"""
