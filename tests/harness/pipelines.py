"""Entries for `pipeline_config_list`, with links written as `node.item`."""


def links(**sources):
    return [
        {name: dict(zip(("node_name", "data_item"), source.split("."), strict=True))}
        for name, source in sources.items()
    ]


def node(name, runs, outputs="y", options=None, **inputs):
    kind = (
        {"type": "python", "handler_path": runs} if runs.endswith(".py") else {"type": "DL model", "model_name": runs}
    )
    aliases = [{"data_item": output, "alias": output} for output in outputs.split()]
    return {"name": name, **kind, "inputs": links(**inputs), "outputs": aliases} | (options or {})


def pipeline(name, *nodes, options=None, **outputs):
    return {"name": name, "inputs": ["x"], "nodes": nodes, "outputs": links(**outputs)} | (options or {})
