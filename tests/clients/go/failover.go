package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"strconv"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

// tally is what became of the numbered messages.
type tally struct {
	sync.Mutex
	confirmed          []int
	consumed           map[int]bool
	deliveries, errors int
	last               time.Time
	longestGap         time.Duration
}

func failover() {
	t := &tally{consumed: map[int]bool{}}
	publishing, stop := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer func() {
			if err := recover(); err != nil {
				t.fail(err)
			}
		}()
		t.work(publishing)
	}()
	must(io.Copy(io.Discard, os.Stdin))
	stop()
	select {
	case <-done:
	case <-time.After(90 * time.Second):
		t.fail("timed out")
	}
	lost := t.lost()
	t.Lock()
	defer t.Unlock()
	fmt.Printf(`{"confirmed":%d,"lost":%d,"duplicated":%d,"errors":%d,"longest_gap_ms":%d}`+"\n",
		len(t.confirmed), lost, t.deliveries-len(t.consumed), t.errors, t.longestGap.Milliseconds())
}

func (t *tally) work(publishing context.Context) {
	conn := must(amqp.Dial(url))
	publisher, consumer := must(conn.Channel()), must(conn.Channel())
	go failOnEach(t, conn.NotifyClose(make(chan *amqp.Error, 1)))
	go failOnEach(t, publisher.NotifyClose(make(chan *amqp.Error, 1)))
	go failOnEach(t, consumer.NotifyClose(make(chan *amqp.Error, 1)))
	go failOnEach(t, consumer.NotifyCancel(make(chan string, 1)))
	queue := declare(publisher, "failover", amqp.Table{"x-queue-type": "classic"})
	try(publisher.Confirm(false))
	try(consumer.Qos(20, 0, false))
	go t.receive(consume(consumer, queue, false))
	for number := 0; publishing.Err() == nil; number++ {
		if !publish(publisher, queue, strconv.Itoa(number)) {
			t.fail("not confirmed")
		} else if t.confirm(number) == 1 {
			wait(patience, t.drained)
			fmt.Println("ready")
		}
		time.Sleep(20 * time.Millisecond)
	}
	wait(time.Minute, t.drained)
	try(consumer.Close())
	remove(publisher, queue)
	try(conn.Close())
}

func (t *tally) receive(deliveries <-chan amqp.Delivery) {
	for delivery := range deliveries {
		// Acked first, so that the channel is not closed with an ack still to come.
		if err := delivery.Ack(false); err != nil {
			t.fail(err)
		}
		t.Lock()
		if t.deliveries > 0 {
			t.longestGap = max(t.longestGap, time.Since(t.last))
		}
		t.last = time.Now()
		t.deliveries++
		t.consumed[must(strconv.Atoi(string(delivery.Body)))] = true
		t.Unlock()
	}
}

// confirm returns how many messages have been confirmed.
func (t *tally) confirm(number int) int {
	t.Lock()
	defer t.Unlock()
	t.confirmed = append(t.confirmed, number)
	return len(t.confirmed)
}

func (t *tally) lost() (count int) {
	t.Lock()
	defer t.Unlock()
	for _, number := range t.confirmed {
		if !t.consumed[number] {
			count++
		}
	}
	return count
}

func (t *tally) drained() bool { return t.lost() == 0 }

func (t *tally) fail(err any) {
	t.Lock()
	defer t.Unlock()
	t.errors++
	log.Println(err)
}

func failOnEach[T any](t *tally, notices <-chan T) {
	for notice := range notices {
		t.fail(notice)
	}
}
