// `serve PORT` echoes, with a selector. `call PORT` checks the echo of many blocks on several
// connections, with blocking sockets that have a timeout.
import java.io.IOException;
import java.io.UncheckedIOException;
import java.net.InetSocketAddress;
import java.net.Socket;
import java.net.StandardSocketOptions;
import java.nio.ByteBuffer;
import java.nio.channels.SelectionKey;
import java.nio.channels.Selector;
import java.nio.channels.ServerSocketChannel;
import java.nio.channels.SocketChannel;
import java.util.Arrays;
import java.util.Random;
import java.util.stream.IntStream;

public class Echo {
    static void echo(SelectionKey key) throws IOException {
        SocketChannel channel = (SocketChannel) key.channel();
        ByteBuffer buffer = (ByteBuffer) key.attachment();
        if (key.isReadable() && channel.read(buffer) < 0) {
            channel.close();
            return;
        }
        channel.write(buffer.flip());
        key.interestOps(buffer.hasRemaining() ? SelectionKey.OP_WRITE : SelectionKey.OP_READ);
        buffer.compact();
    }

    static void serve(InetSocketAddress address) throws IOException {
        Selector selector = Selector.open();
        ServerSocketChannel listener = ServerSocketChannel.open().bind(address);
        listener.configureBlocking(false).register(selector, SelectionKey.OP_ACCEPT);
        while (true) {
            selector.select();
            for (SelectionKey key : selector.selectedKeys()) {
                if (key.isAcceptable())
                    listener.accept()
                        .setOption(StandardSocketOptions.TCP_NODELAY, true)
                        .configureBlocking(false)
                        .register(selector, SelectionKey.OP_READ, ByteBuffer.allocate(65536));
                else
                    echo(key);
            }
            selector.selectedKeys().clear();
        }
    }

    static void check(InetSocketAddress address, Random source) {
        try (Socket socket = new Socket()) {
            socket.connect(address);
            socket.setTcpNoDelay(true);
            socket.setSoTimeout(60000);
            for (int round = 0; round < 300; round++) {
                byte[] block = new byte[1 + source.nextInt(30000)];
                source.nextBytes(block);
                socket.getOutputStream().write(block);
                if (!Arrays.equals(socket.getInputStream().readNBytes(block.length), block))
                    throw new IOException("wrong bytes in round " + round);
            }
            socket.shutdownOutput();
            if (socket.getInputStream().read() != -1)
                throw new IOException("bytes after the end");
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    public static void main(String[] arguments) throws IOException {
        var address = new InetSocketAddress("127.0.0.1", Integer.parseInt(arguments[1]));
        if (arguments[0].equals("serve"))
            serve(address);
        IntStream.range(0, 4).parallel().forEach(seed -> check(address, new Random(seed)));
        System.out.println("checked");
    }
}
