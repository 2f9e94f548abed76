// controller-runtime peer: the operator of the example website_operator, with default settings.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	appsapply "k8s.io/client-go/applyconfigurations/apps/v1"
	coreapply "k8s.io/client-go/applyconfigurations/core/v1"
	metaapply "k8s.io/client-go/applyconfigurations/meta/v1"
	"k8s.io/client-go/kubernetes/scheme"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/log/zap"
	"sigs.k8s.io/controller-runtime/pkg/metrics/server"
)

const name = "website-operator"

type reconciler struct{ client.Client }

func (r reconciler) Reconcile(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
	var site Website
	if err := r.Get(ctx, request.NamespacedName, &site); err != nil {
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}
	if site.DeletionTimestamp != nil {
		return ctrl.Result{}, nil
	}
	fmt.Println("reconciling", site.Name, site.Generation)

	var page corev1.ConfigMap
	if err := r.Get(ctx, request.NamespacedName, &page); client.IgnoreNotFound(err) != nil {
		return ctrl.Result{}, err
	}
	if !metav1.IsControlledBy(&page, &site) || page.Data["index.html"] != site.Spec.Content {
		if err := r.Apply(ctx, pageOf(&site), client.FieldOwner(name), client.ForceOwnership); err != nil {
			return ctrl.Result{}, err
		}
	}

	var servers appsv1.Deployment
	if err := r.Get(ctx, request.NamespacedName, &servers); client.IgnoreNotFound(err) != nil {
		return ctrl.Result{}, err
	}
	if !metav1.IsControlledBy(&servers, &site) || *servers.Spec.Replicas != site.Spec.Replicas {
		if err := r.Apply(ctx, serversOf(&site), client.FieldOwner(name), client.ForceOwnership); err != nil {
			return ctrl.Result{}, err
		}
	}

	ready := metav1.Condition{Type: "Ready", Status: "False", Reason: "Starting", ObservedGeneration: site.Generation}
	if servers.Status.ReadyReplicas >= site.Spec.Replicas {
		ready.Status, ready.Reason = "True", "Serving"
	}
	before := client.MergeFromWithOptions(site.DeepCopyObject().(*Website), client.MergeFromWithOptimisticLock{})
	if !meta.SetStatusCondition(&site.Status.Conditions, ready) {
		return ctrl.Result{}, nil
	}
	return ctrl.Result{}, r.Status().Patch(ctx, &site, before, client.FieldOwner(name))
}

func ownerOf(site *Website) *metaapply.OwnerReferenceApplyConfiguration {
	return metaapply.OwnerReference().WithAPIVersion(groupVersion.String()).WithKind("Website").
		WithName(site.Name).WithUID(site.UID).WithController(true).WithBlockOwnerDeletion(true)
}

func pageOf(site *Website) *coreapply.ConfigMapApplyConfiguration {
	return coreapply.ConfigMap(site.Name, site.Namespace).WithOwnerReferences(ownerOf(site)).
		WithData(map[string]string{"index.html": site.Spec.Content})
}

func serversOf(site *Website) *appsapply.DeploymentApplyConfiguration {
	labels := map[string]string{"website": site.Name}
	container := coreapply.Container().WithName("nginx").WithImage("nginx:1.29").
		WithVolumeMounts(coreapply.VolumeMount().WithName("page").WithMountPath("/usr/share/nginx/html"))
	volume := coreapply.Volume().WithName("page").WithConfigMap(coreapply.ConfigMapVolumeSource().WithName(site.Name))
	pod := coreapply.PodTemplateSpec().WithLabels(labels).
		WithSpec(coreapply.PodSpec().WithContainers(container).WithVolumes(volume))
	spec := appsapply.DeploymentSpec().WithReplicas(site.Spec.Replicas).
		WithSelector(metaapply.LabelSelector().WithMatchLabels(labels)).WithTemplate(pod)
	return appsapply.Deployment(site.Name, site.Namespace).WithOwnerReferences(ownerOf(site)).WithSpec(spec)
}

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: <namespace>")
	}
	ctrl.SetLogger(zap.New())
	scheme.Scheme.AddKnownTypes(groupVersion, &Website{}, &WebsiteList{})
	metav1.AddToGroupVersion(scheme.Scheme, groupVersion)
	manager, err := ctrl.NewManager(ctrl.GetConfigOrDie(), ctrl.Options{
		Cache:                   cache.Options{DefaultNamespaces: map[string]cache.Config{os.Args[1]: {}}},
		Metrics:                 server.Options{BindAddress: "127.0.0.1:0"},
		LeaderElection:          true,
		LeaderElectionID:        name,
		LeaderElectionNamespace: os.Args[1],
	})
	if err != nil {
		log.Fatal(err)
	}
	err = ctrl.NewControllerManagedBy(manager).
		For(&Website{}).Owns(&appsv1.Deployment{}).Owns(&corev1.ConfigMap{}).
		WithOptions(controller.Options{MaxConcurrentReconciles: 8}).
		Complete(reconciler{manager.GetClient()})
	if err != nil {
		log.Fatal(err)
	}
	log.Fatal(manager.Start(ctrl.SetupSignalHandler()))
}
