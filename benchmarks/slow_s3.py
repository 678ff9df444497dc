"""moto's S3 server with a delay before every reply: `python -m benchmarks.slow_s3 PORT SECONDS`."""

import logging
import sys
import time
from typing import Any

from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import run_simple

if __name__ == "__main__":
    moto = DomainDispatcherApplication(create_backend_app)

    def delayed(*request: Any) -> Any:
        time.sleep(float(sys.argv[2]))
        return moto(*request)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    run_simple("127.0.0.1", int(sys.argv[1]), delayed, threaded=True)
