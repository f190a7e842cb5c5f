"""An asyncio echo server, or with "client FILE" its client."""

import asyncio
import sys
from pathlib import Path

HOST, PORT = "127.0.0.1", 7609


async def echo(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(65536):
        writer.write(data)
        await writer.drain()
    writer.close()


async def serve() -> None:
    await (await asyncio.start_server(echo, HOST, PORT)).serve_forever()


async def check(content: bytes) -> bool:
    reader, writer = await asyncio.open_connection(HOST, PORT)
    echoed = asyncio.create_task(reader.read())
    for at in range(0, len(content), 100_000):
        writer.write(content[at : at + 100_000])
        await writer.drain()
        if at == 10_000_000:  # a child must leave the rings alone
            await (await asyncio.create_subprocess_exec("true")).wait()
    writer.write_eof()
    return await echoed == content


async def client(path: str) -> None:
    content = Path(path).read_bytes()
    results = await asyncio.gather(*(check(content) for _ in range(4)))
    print(sum(results), "echoes are right")


asyncio.run(client(sys.argv[2]) if sys.argv[1] == "client" else serve())
