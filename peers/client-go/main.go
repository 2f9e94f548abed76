// client-go peer: typed SharedInformerFactory, default settings, protobuf (PEER_JSON=1: JSON).
package main

import (
	"encoding/json"
	"fmt"
	"log"
	"os"
	"strconv"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/clientcmd"
)

const usage = "usage: <configmaps|pods|secrets> <namespace>"

var running int // keeps the status.phase read alive

func loadConfig() (*rest.Config, error) {
	if os.Getenv("PEER_IN_CLUSTER") == "1" {
		return rest.InClusterConfig()
	}
	return clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG"))
}

func main() {
	if len(os.Args) != 3 {
		log.Fatal(usage)
	}
	quiet := os.Getenv("PEER_QUIET") == "1"
	target, _ := strconv.Atoi(os.Getenv("PEER_EVENTS"))

	config, err := loadConfig()
	if err != nil {
		log.Fatal(err)
	}
	config.ContentType = runtime.ContentTypeProtobuf
	if os.Getenv("PEER_JSON") == "1" {
		config.ContentType = runtime.ContentTypeJSON
	}
	factory := informers.NewSharedInformerFactoryWithOptions(
		kubernetes.NewForConfigOrDie(config), 0, informers.WithNamespace(os.Args[2]))
	var informer cache.SharedIndexInformer
	switch os.Args[1] {
	case "configmaps":
		informer = factory.Core().V1().ConfigMaps().Informer()
	case "pods":
		informer = factory.Core().V1().Pods().Informer()
	case "secrets":
		informer = factory.Core().V1().Secrets().Informer()
	default:
		log.Fatal(usage)
	}

	count := 0
	reached := make(chan struct{})
	reach := sync.OnceFunc(func() { close(reached) })
	out := json.NewEncoder(os.Stdout) // unbuffered: one write a line
	handle := func(kind string, obj any) {
		if tombstone, ok := obj.(cache.DeletedFinalStateUnknown); ok {
			obj = tombstone.Obj
		}
		if quiet {
			if pod, ok := obj.(*corev1.Pod); ok && pod.Status.Phase == corev1.PodRunning {
				running++
			}
			if count++; count == target {
				reach()
			}
			return
		}
		m, ok := obj.(metav1.Object)
		if !ok {
			log.Printf("unexpected object %T", obj)
			return
		}
		metadata := map[string]any{"name": m.GetName(), "uid": m.GetUID(), "resourceVersion": m.GetResourceVersion()}
		if err := out.Encode(map[string]any{"type": kind, "object": map[string]any{"metadata": metadata}}); err != nil {
			log.Fatal(err)
		}
	}
	registration, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    func(obj any) { handle("ADDED", obj) },
		UpdateFunc: func(_, obj any) { handle("MODIFIED", obj) },
		DeleteFunc: func(obj any) { handle("DELETED", obj) },
	})
	if err != nil {
		log.Fatal(err)
	}

	stop := make(chan struct{})
	factory.Start(stop)
	if quiet {
		// Not WaitForCacheSync: its 100 ms poll would be counted in the time to sync.
		<-registration.HasSyncedChecker().Done()
		fmt.Println("synced", len(informer.GetStore().ListKeys()))
		<-reached
		fmt.Println("done")
	}
	<-stop
}
