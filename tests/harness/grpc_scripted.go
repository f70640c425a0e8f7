// The Go implementation of grpc_scripted.py, which documents scripts and results.
//
//	grpc_scripted serve ADDRESS
//	grpc_scripted call ADDRESS    reads scripts from stdin and prints the result of each
package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"sort"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

const unlimited = 1 << 30

// The value is Text repeated Count times. Each character of Text encodes one byte.
type field struct {
	Name, Text string
	Count      int
}

type response struct {
	Early             bool
	Headers, Trailers []field
	Replies           []int
	Code              uint32
	Details           string
}

type script struct {
	Authority, Path string
	Metadata        []field
	Requests        []int
	Response        json.RawMessage
	Timeout         float64
}

type rawCodec struct{}

func (rawCodec) Marshal(message interface{}) ([]byte, error) { return message.([]byte), nil }
func (rawCodec) String() string                              { return "raw" }
func (rawCodec) Unmarshal(data []byte, message interface{}) error {
	*message.(*[]byte) = data
	return nil
}

func exitOnError(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func expandFields(fields []field) metadata.MD {
	all := metadata.MD{}
	for _, field := range fields {
		var value []byte
		for _, character := range field.Text {
			value = append(value, byte(character))
		}
		all.Append(field.Name, strings.Repeat(string(value), field.Count))
	}
	return all
}

func formatDigest(data []byte) string {
	return fmt.Sprintf("%d:%.4x", len(data), sha256.Sum256(data))
}

func formatMetadata(all metadata.MD) []string {
	lines := []string{}
	for name, values := range all {
		for index, value := range values {
			if name != "grpc-timeout" {
				lines = append(lines, fmt.Sprintf("%s[%d]=%s", name, index, formatDigest([]byte(value))))
			}
		}
	}
	sort.Strings(lines)
	return lines
}

func makeMessage(size int) []byte {
	return bytes.Repeat([]byte("abcdefg"), size/7+1)[:size]
}

func handleCall(_ interface{}, stream grpc.ServerStream) error {
	incoming, _ := metadata.FromIncomingContext(stream.Context())
	var params response
	exitOnError(json.Unmarshal([]byte(incoming["x-response"][0]), &params))
	method, _ := grpc.MethodFromServerStream(stream)
	received := append(formatMetadata(incoming), method)
	for !params.Early {
		var request []byte
		if err := stream.RecvMsg(&request); err == io.EOF {
			break
		} else if err != nil {
			return err
		}
		received = append(received, formatDigest(request))
	}
	stream.SetTrailer(metadata.Join(expandFields(params.Trailers), metadata.MD{"x-received": received}))
	if len(params.Headers) > 0 {
		if err := stream.SendHeader(expandFields(params.Headers)); err != nil {
			return err
		}
	}
	for _, size := range params.Replies {
		if err := stream.SendMsg(makeMessage(size)); err != nil {
			return err
		}
	}
	return status.Error(codes.Code(params.Code), params.Details)
}

func makeCall(channel *grpc.ClientConn, params script) map[string]interface{} {
	sent := expandFields(params.Metadata)
	sent.Append("x-response", string(params.Response))
	ctx, cancel := context.WithTimeout(metadata.NewOutgoingContext(context.Background(), sent),
		time.Duration(params.Timeout*float64(time.Second)))
	defer cancel()
	result := map[string]interface{}{}
	kind := grpc.StreamDesc{ClientStreams: true, ServerStreams: true}
	stream, err := channel.NewStream(ctx, &kind, params.Path)
	if err == nil {
		for _, size := range params.Requests {
			if stream.SendMsg(makeMessage(size)) != nil {
				break
			}
		}
		exitOnError(stream.CloseSend())
		replies := []string{}
		for err == nil {
			var reply []byte
			if err = stream.RecvMsg(&reply); err == nil {
				replies = append(replies, formatDigest(reply))
			}
		}
		headers, _ := stream.Header()
		result["replies"] = replies
		result["headers"] = formatMetadata(headers)
		result["trailers"] = formatMetadata(stream.Trailer())
	}
	if err == io.EOF {
		err = nil
	}
	result["code"] = status.Code(err)
	result["details"] = status.Convert(err).Message()
	return result
}

func runScripts(network, address string) {
	dial := func(context.Context, string) (net.Conn, error) { return net.Dial(network, address) }
	channels := map[string]*grpc.ClientConn{}
	for scripts := json.NewDecoder(os.Stdin); scripts.More(); {
		var params script
		exitOnError(scripts.Decode(&params))
		if channels[params.Authority] == nil {
			channel, err := grpc.Dial("backend", grpc.WithInsecure(), grpc.WithContextDialer(dial),
				grpc.WithAuthority(params.Authority),
				grpc.WithDefaultCallOptions(grpc.CallCustomCodec(rawCodec{}),
					grpc.MaxCallRecvMsgSize(unlimited)))
			exitOnError(err)
			channels[params.Authority] = channel
		}
		exitOnError(json.NewEncoder(os.Stdout).Encode(makeCall(channels[params.Authority], params)))
	}
}

func main() {
	network, address := "tcp", os.Args[2]
	if strings.HasPrefix(address, "unix:") {
		network, address = "unix", strings.TrimPrefix(address, "unix:")
	}
	if os.Args[1] == "call" {
		runScripts(network, address)
		return
	}
	listener, err := net.Listen(network, address)
	exitOnError(err)
	server := grpc.NewServer(grpc.CustomCodec(rawCodec{}), grpc.MaxRecvMsgSize(unlimited),
		grpc.UnknownServiceHandler(handleCall))
	exitOnError(server.Serve(listener))
}
