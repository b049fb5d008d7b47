"""Real PostgreSQL and MySQL servers on loopback, for `make test-databases`."""

import contextlib
import os
import signal
import subprocess

import sqlalchemy

from tests.processes import wait_until
from tests.reporters.mlflow.server import free_port

PASSWORD = "hunter2"
# Neither server runs as root. In a user namespace the files stay ours, under another number.
_NOT_AS_ROOT = ["unshare", "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else []


def _postgresql(folder, port):
    (folder / "password").write_text(PASSWORD)
    create = ["initdb", "-D", "data", "-U", "ada", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8", "-N"]
    serve = ["postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]
    return create, serve, f"postgresql+psycopg2://ada:{PASSWORD}@127.0.0.1:{port}", "postgres"


def _mysql(folder, port):
    (folder / "user.sql").write_text(f"CREATE USER ada IDENTIFIED BY '{PASSWORD}';\nGRANT ALL ON *.* TO ada;\n")
    shared = ["mysqld", "--no-defaults", f"--datadir={folder}/data", "--innodb-flush-log-at-trx-commit=0"]
    serve = [*shared, "--bind-address=127.0.0.1", f"--port={port}", "--mysqlx=OFF", "--socket=socket", "--skip-log-bin"]
    serve.append(f"--init-file={folder}/user.sql")
    return [*shared, "--initialize-insecure"], serve, f"mysql+pymysql://ada:{PASSWORD}@127.0.0.1:{port}", "mysql"


SERVERS = {"postgresql": _postgresql, "mysql": _mysql}


@contextlib.contextmanager
def database_server(kind, folder):
    """Yields a function that makes an empty database of the given name, and returns its URI."""
    create, serve, address, own = SERVERS[kind](folder, free_port())
    engine = sqlalchemy.create_engine(f"{address}/{own}", isolation_level="AUTOCOMMIT")

    def answers():
        assert server.poll() is None, (folder / "server.log").read_text()
        with contextlib.suppress(sqlalchemy.exc.OperationalError), engine.connect():
            return True

    def new_database(name):
        with engine.connect() as connection:
            connection.exec_driver_sql(f"CREATE DATABASE {name}")
        return f"{address}/{name}"

    with open(folder / "server.log", "wb") as output:
        options = {"cwd": folder, "stdout": output, "stderr": output}
        assert not subprocess.run(_NOT_AS_ROOT + create, **options).returncode, (folder / "server.log").read_text()
        server = subprocess.Popen(_NOT_AS_ROOT + serve, process_group=0, **options)
    try:
        wait_until(answers)
        yield new_database
    finally:
        engine.dispose()
        server.send_signal(signal.SIGQUIT)
        server.wait(120)
