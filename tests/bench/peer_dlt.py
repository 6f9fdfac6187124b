"""The jobs in dlt, at the fastest settings known, with its telemetry off.

usage: peer_dlt.py DB_PORT DB_NAME URL record|bulk|pull
"""

import os
import sys
import tempfile


def push(dlt, database, url, bulk, rows_in_file):
    import sqlalchemy
    import urllib3
    from dlt.sources.sql_database import sql_table

    engine, http = sqlalchemy.create_engine(database, pool_size=34), urllib3.PoolManager(maxsize=32)

    @dlt.destination(batch_size=500 if bulk else 50, loader_file_format="parquet")
    def crm(batch, _table):
        rows = batch.to_pylist()
        shaped = [{"email": row["email"], "name": row["full_name"], "data": row["payload"]} for row in rows]
        for body in [shaped] if bulk else shaped:
            if http.request("POST", url, json=body).status != 200:
                raise RuntimeError("the API refused a request")
        ids = ",".join(str(row["id"]) for row in rows)
        with engine.begin() as connection:
            connection.exec_driver_sql(f"UPDATE customers SET sync_status = 'SYNCED' WHERE id IN ({ids})")

    def pending(query, table):
        return query.where(table.c.sync_status == "PENDING")

    rows = sql_table(
        engine, table="customers", backend="pyarrow", chunk_size=rows_in_file, query_adapter_callback=pending
    )
    dlt.pipeline("customers", destination=crm).run(rows)


def pull(dlt, database, url):
    from dlt.sources.rest_api import rest_api_source

    endpoint = {
        "path": url,
        "data_selector": "items",
        "paginator": {"type": "cursor", "cursor_path": "next", "cursor_param": "after"},
    }
    orders = {"name": "dlt_orders", "primary_key": "id", "write_disposition": "merge", "endpoint": endpoint}
    table = dlt.destinations.sqlalchemy(database, create_primary_keys=True)
    pipeline = dlt.pipeline("orders", destination=table, dataset_name=database.rpartition("/")[2])
    pipeline.run(rest_api_source({"client": {"base_url": url}, "resources": [orders]}))


def main(port, name, url, mode):
    database, rows_in_file = f"mysql+pymysql://root@127.0.0.1:{port}/{name}", 10_000 if mode == "bulk" else 500
    os.environ |= {"RUNTIME__DLTHUB_TELEMETRY": "false", "DLT_DATA_DIR": tempfile.mkdtemp(dir=".")}
    if mode != "pull":
        # A load file has one worker, so only small files are sent in parallel. For single rows, four workers beat 32.
        os.environ["LOAD__WORKERS"] = os.environ.get("WORKERS", "32")
        os.environ |= {f"DATA_WRITER__{what}_MAX_ITEMS": str(rows_in_file) for what in ("FILE", "BUFFER")}
    import dlt

    if mode == "pull":
        pull(dlt, database, url)
    else:
        push(dlt, database, url, mode == "bulk", rows_in_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
