// The test program on amqp091-go. See ../run for its modes.
package main

import (
	"fmt"
	"math/rand"
	"os"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

const patience = 20 * time.Second

var (
	url    = os.Args[2]
	prefix = fmt.Sprintf("go-%016x", rand.Uint64())
)

func main() {
	map[string]func(){"scenarios": scenarios, "failover": failover, "management": management}[os.Args[1]]()
}

func try(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	try(err)
	return value
}

func wait(limit time.Duration, condition func() bool) {
	for deadline := time.Now().Add(limit); !condition(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			panic("timed out")
		}
	}
}

func declare(ch *amqp.Channel, name string, args amqp.Table) string {
	return must(ch.QueueDeclare(prefix+"."+name, true, false, false, false, args)).Name
}

func remove(ch *amqp.Channel, queue string) {
	must(ch.QueueDelete(queue, false, false, false))
}

func consume(ch *amqp.Channel, queue string, autoAck bool) <-chan amqp.Delivery {
	return must(ch.Consume(queue, "", autoAck, false, false, false, nil))
}

func persistent(body string) amqp.Publishing {
	return amqp.Publishing{Body: []byte(body), DeliveryMode: amqp.Persistent}
}

// publish tells whether the message was acked. The channel must be in confirm mode.
func publish(ch *amqp.Channel, queue, body string) bool {
	return must(ch.PublishWithDeferredConfirm("", queue, true, false, persistent(body))).Wait()
}
