package main

import (
	"bytes"
	"errors"
	"fmt"
	"log"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

const replyTo = "amq.rabbitmq.reply-to"

func scenarios() {
	for _, scenario := range []func(*amqp.Connection, *amqp.Channel){
		confirms, get, prefetch, transactions, cancel, directReply, fanOut, content, refusals,
		wrongPassword,
	} {
		conn := must(amqp.Dial(url))
		scenario(conn, must(conn.Channel()))
		try(conn.Close())
	}
}

func check[T comparable](name string, result, expected T) {
	fmt.Printf("%s: %v\n", name, result)
	if result != expected {
		log.Fatalf("%s: expected %v", name, expected)
	}
}

func next[T any](from <-chan T) T {
	select {
	case value, open := <-from:
		if !open {
			panic("closed")
		}
		return value
	case <-time.After(patience):
		panic("timed out")
	}
}

func depth(ch *amqp.Channel, queue string) int {
	return must(ch.QueueDeclarePassive(queue, true, false, false, false, nil)).Messages
}

// checkGet returns the delivery tag of the message that it got.
func checkGet(name string, ch *amqp.Channel, queue, expected string) uint64 {
	message, found, err := ch.Get(queue, false)
	try(err)
	result := "empty"
	if found {
		result = fmt.Sprintf("%s, redelivered %t", message.Body, message.Redelivered)
	}
	check(name, result, expected)
	return message.DeliveryTag
}

func confirms(_ *amqp.Connection, ch *amqp.Channel) {
	queue := declare(ch, "confirms", amqp.Table{"x-max-length": 1, "x-overflow": "reject-publish"})
	returns := ch.NotifyReturn(make(chan amqp.Return, 1))
	try(ch.Confirm(false))
	check("acked", publish(ch, queue, "m"), true)
	check("acked by a full queue", publish(ch, queue, "m"), false)
	check("acked without a queue", publish(ch, prefix+".missing", "m"), true)
	check("mandatory", next(returns).ReplyCode, 312)
	remove(ch, queue)
}

func get(conn *amqp.Connection, ch *amqp.Channel) {
	queue := declare(ch, "get", nil)
	try(ch.Confirm(false))
	checkGet("get empty", ch, queue, "empty")
	publish(ch, queue, "m")
	try(ch.Reject(checkGet("get", ch, queue, "m, redelivered false"), true))
	wait(patience, func() bool { return depth(ch, queue) == 1 })
	try(ch.Ack(checkGet("get after reject", ch, queue, "m, redelivered true"), false))
	// Closing would put the message back if the ack had been lost.
	try(ch.Close())
	ch = must(conn.Channel())
	checkGet("get after ack", ch, queue, "empty")
	remove(ch, queue)
}

func prefetch(_ *amqp.Connection, ch *amqp.Channel) {
	queue := declare(ch, "prefetch", nil)
	try(ch.Confirm(false))
	for i := 0; i < 5; i++ {
		publish(ch, queue, "m")
	}
	try(ch.Qos(2, 0, false))
	deliveries := consume(ch, queue, false)
	next(deliveries)
	second := next(deliveries)
	check("waiting after 2 arrived", depth(ch, queue), 3)
	try(second.Ack(true))
	next(deliveries)
	next(deliveries)
	check("waiting after 4 arrived", depth(ch, queue), 1)
	remove(ch, queue)
	// The library hands over all that it has received before it ends a cancelled consumer.
	extra := 0
	for range deliveries {
		extra++
	}
	check("arrived beyond the prefetch", extra, 0)
}

func transactions(_ *amqp.Connection, ch *amqp.Channel) {
	queue := declare(ch, "transactions", nil)
	try(ch.Tx())
	try(ch.Publish("", queue, false, false, persistent("dropped")))
	try(ch.TxRollback())
	check("rollback", depth(ch, queue), 0)
	try(ch.Publish("", queue, false, false, persistent("kept")))
	check("before commit", depth(ch, queue), 0)
	try(ch.TxCommit())
	checkGet("commit", ch, queue, "kept, redelivered false")
	remove(ch, queue)
}

func cancel(conn *amqp.Connection, ch *amqp.Channel) {
	queue := declare(ch, "cancel", nil)
	notices := ch.NotifyCancel(make(chan string, 1))
	must(ch.Consume(queue, "mine", false, false, false, false, nil))
	remove(must(conn.Channel()), queue)
	check("cancel notice", next(notices), "mine")
}

func directReply(_ *amqp.Connection, ch *amqp.Channel) {
	queue := declare(ch, "requests", nil)
	replies := consume(ch, replyTo, true)
	other := must(amqp.Dial(url))
	server := must(other.Channel())
	try(ch.Publish("", queue, false, false, amqp.Publishing{Body: []byte("ping"), ReplyTo: replyTo}))
	request := next(consume(server, queue, true))
	try(server.Publish("", request.ReplyTo, false, false, amqp.Publishing{Body: []byte("pong")}))
	check("direct reply-to", fmt.Sprintf("%s %s", request.Body, next(replies).Body), "ping pong")
	try(other.Close())
	remove(ch, queue)
}

func fanOut(_ *amqp.Connection, ch *amqp.Channel) {
	exchange := prefix + ".fanout"
	try(ch.ExchangeDeclare(exchange, "fanout", true, false, false, false, nil))
	var inboxes [2]<-chan amqp.Delivery
	for i := range inboxes {
		queue := must(ch.QueueDeclare("", false, false, true, false, nil)).Name
		try(ch.QueueBind(queue, "", exchange, false, nil))
		inboxes[i] = consume(ch, queue, true)
	}
	try(ch.Publish(exchange, "", false, false, persistent("all")))
	check("fan-out", fmt.Sprintf("%s %s", next(inboxes[0]).Body, next(inboxes[1]).Body), "all all")
	try(ch.ExchangeDelete(exchange, false, false))
}

func content(_ *amqp.Connection, ch *amqp.Channel) {
	queue := declare(ch, "content", nil)
	sent := amqp.Publishing{
		Headers: amqp.Table{
			"flag": true, "list": []any{1, "two"}, "table": amqp.Table{"n": int64(1 << 40)},
		},
		ContentType: "application/octet-stream", ContentEncoding: "identity",
		DeliveryMode: 2, Priority: 3, CorrelationId: "correlation", ReplyTo: "reply",
		Expiration: "600000", MessageId: "message", Timestamp: time.Unix(1_700_000_000, 0),
		Type: "type", AppId: "app", Body: make([]byte, 300*1024),
	}
	for i := range sent.Body {
		sent.Body[i] = byte(i % 251)
	}
	try(ch.Publish("", queue, false, false, sent))
	got := next(consume(ch, queue, true))
	properties := fmt.Sprint([]any{
		got.ContentType, got.ContentEncoding, got.DeliveryMode, got.Priority, got.CorrelationId,
		got.ReplyTo, got.Expiration, got.MessageId, got.Timestamp.Unix(), got.Type, got.AppId,
	})
	check("properties", properties,
		"[application/octet-stream identity 2 3 correlation reply 600000 message 1700000000 type app]")
	check("headers", fmt.Sprint(got.Headers), fmt.Sprint(sent.Headers))
	check("large body intact", bytes.Equal(got.Body, sent.Body), true)
	remove(ch, queue)
}

func refusals(conn *amqp.Connection, ch *amqp.Channel) {
	queue, missing := declare(ch, "errors", nil), prefix+".missing"
	// Results are ignored: a method without a reply shows its failure only by closing the channel.
	fails := func(name string, code int, act func(*amqp.Channel)) {
		doomed := must(conn.Channel())
		closed := doomed.NotifyClose(make(chan *amqp.Error, 1))
		act(doomed)
		err := next(closed)
		check(name, err.Code, code)
		fmt.Printf("%s text: %s\n", name, strings.ReplaceAll(err.Reason, prefix, "PREFIX"))
	}
	fails("passive declare", 404, func(c *amqp.Channel) {
		c.QueueDeclarePassive(missing, true, false, false, false, nil)
	})
	fails("inequivalent", 406, func(c *amqp.Channel) {
		c.QueueDeclare(queue, true, false, false, false, amqp.Table{"x-max-length": 1})
	})
	fails("missing exchange", 404, func(c *amqp.Channel) {
		c.Publish(missing, "", false, false, persistent("m"))
	})
	fails("unknown delivery tag", 406, func(c *amqp.Channel) { c.Ack(99, false) })
	remove(ch, queue)
}

func wrongPassword(*amqp.Connection, *amqp.Channel) {
	wrong := must(amqp.ParseURI(url))
	wrong.Password = "wrong"
	_, err := amqp.Dial(wrong.String())
	result := fmt.Sprint(err)
	if refusal := new(amqp.Error); errors.As(err, &refusal) {
		result = fmt.Sprint("refused ", refusal.Code)
	}
	check("wrong password", result, "refused 403")
}
