"""`serve PORT` echoes. `call PORT` checks the echo of many blocks on several connections."""
import asyncio
import random
import sys


async def run_server(port):
    async def serve_echo(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
        writer.close()

    await (await asyncio.start_server(serve_echo, "127.0.0.1", port)).serve_forever()


async def run_client(port):
    async def check_echoes(rng):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for _ in range(300):
            block = rng.randbytes(rng.randint(1, 30000))
            writer.write(block)
            assert await reader.readexactly(len(block)) == block
        writer.write_eof()
        assert await reader.read() == b""
        writer.close()

    await asyncio.gather(*(check_echoes(random.Random(seed)) for seed in range(4)))
    print("checked")


asyncio.run({"serve": run_server, "call": run_client}[sys.argv[1]](int(sys.argv[2])))
