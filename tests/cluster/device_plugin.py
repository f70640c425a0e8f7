"""A shared-device plugin that runs on the node and offers its Soft-RoCE device as rdma/hca."""
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

PLUGIN_DIRECTORY = "/var/lib/kubelet/device-plugins"
DEVICE = b"/dev/infiniband/uverbs0"


def encode_message(**fields):
    """Encodes a protobuf message of short length-delimited fields: encode_message(f1=b"x")."""
    return b"".join(
        bytes([int(name[1:]) << 3 | 2, len(value)]) + value for name, value in fields.items()
    )


def list_and_watch(request, context):
    yield b"".join(
        encode_message(f1=encode_message(f1=b"%d" % slot, f2=b"Healthy")) for slot in range(16)
    )
    threading.Event().wait()


server = grpc.server(
    ThreadPoolExecutor(4),
    [
        grpc.method_handlers_generic_handler(
            "v1beta1.DevicePlugin",
            {
                "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
                "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
                "Allocate": grpc.unary_unary_rpc_method_handler(
                    lambda *_: encode_message(
                        f1=encode_message(f3=encode_message(f1=DEVICE, f2=DEVICE, f3=b"rw"))
                    )
                ),
            },
        )
    ],
)
server.add_insecure_port(f"unix:{PLUGIN_DIRECTORY}/rdma.sock")
server.start()
grpc.insecure_channel(f"unix:{PLUGIN_DIRECTORY}/kubelet.sock").unary_unary(
    "/v1beta1.Registration/Register"
)(encode_message(f1=b"v1beta1", f2=b"rdma.sock", f3=b"rdma/hca"), wait_for_ready=True)
server.wait_for_termination()
