"""The job as a short hand-written script: it stores nothing, guards nothing and retries nothing.

usage: peer_script.py DB_PORT DB_NAME URL record|bulk|read
"""

import asyncio
import sys

import aiohttp
import aiomysql

QUERY = "SELECT id, email, full_name, payload FROM customers WHERE sync_status = 'PENDING' ORDER BY id"


async def main(port, name, url, mode):
    reading, marking = [
        await aiomysql.connect(host="127.0.0.1", port=int(port), user="root", db=name, autocommit=True)
        for _ in range(2)
    ]
    stream = await reading.cursor(aiomysql.SSCursor if mode == "read" else aiomysql.SSDictCursor)
    await stream.execute(QUERY)
    marker, in_flight = await marking.cursor(), asyncio.Semaphore(32)

    async def send(body):
        async with in_flight, http.post(url, json=body) as response:
            await response.read()

    async with aiohttp.ClientSession(headers={"Authorization": "Bearer unused"}, raise_for_status=True) as http:
        while rows := await stream.fetchmany(50 if mode == "record" else 500):
            if mode == "read":
                continue
            shaped = [{"email": row["email"], "name": row["full_name"], "data": row["payload"]} for row in rows]
            await asyncio.gather(*(send(body) for body in (shaped if mode == "record" else [shaped])))
            await marker.execute(
                f"UPDATE customers SET sync_status = 'SYNCED' WHERE id IN ({','.join(str(row['id']) for row in rows)})"
            )
    for connection in (reading, marking):
        connection.close()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
