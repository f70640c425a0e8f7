// `serve PORT` echoes. `call PORT` checks the echo of many blocks on several connections.
const assert = require("assert");
const crypto = require("crypto");
const net = require("net");

const address = { host: "127.0.0.1", port: Number(process.argv[3]) };

async function check() {
    const socket = net.connect({ ...address, noDelay: true });
    const chunks = socket[Symbol.asyncIterator]();
    for (let round = 0; round < 300; round++) {
        const block = crypto.randomBytes(crypto.randomInt(1, 30000));
        socket.write(block);
        let echo = Buffer.alloc(0);
        while (echo.length < block.length)
            echo = Buffer.concat([echo, (await chunks.next()).value]);
        assert(echo.equals(block));
    }
    socket.end();
    assert((await chunks.next()).done);
}

if (process.argv[2] === "serve")
    net.createServer({ noDelay: true }, (socket) => socket.pipe(socket)).listen(address);
else
    Promise.all([check(), check(), check(), check()]).then(() => console.log("checked"));
