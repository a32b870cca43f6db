"""A running server whose config a test sets."""

from harness.server import Server, write_config


class ConfigurableServer:
    """Tests share it, and each sets the whole config anew."""

    def __init__(self, folder, *flags, env=None):
        self.config = write_config(folder / "config.json", {})
        self.server = Server("--config_path", self.config, *flags, env=env)

    def configure(self, lists=None, /, **models):
        write_config(self.config, models, **lists or {})

    def serve(self, lists=None, /, **models):
        self.configure(lists, **models)
        return self.server.reload()
