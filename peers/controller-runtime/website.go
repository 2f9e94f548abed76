package main

import (
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

var groupVersion = schema.GroupVersion{Group: "example.com", Version: "v1"}

// Website is the custom resource of deploy/website-crd.yaml.
type Website struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Content  string `json:"content"`
		Replicas int32  `json:"replicas"`
	} `json:"spec"`
	Status struct {
		Conditions []metav1.Condition `json:"conditions,omitempty"`
	} `json:"status,omitzero"`
}

// WebsiteList is a list of them.
type WebsiteList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`
	Items           []Website `json:"items"`
}

// DeepCopyObject implements runtime.Object.
func (site *Website) DeepCopyObject() runtime.Object {
	other := *site
	site.ObjectMeta.DeepCopyInto(&other.ObjectMeta)
	other.Status.Conditions = slices.Clone(site.Status.Conditions)
	return &other
}

// DeepCopyObject implements runtime.Object.
func (list *WebsiteList) DeepCopyObject() runtime.Object {
	other := WebsiteList{TypeMeta: list.TypeMeta, ListMeta: *list.ListMeta.DeepCopy()}
	for i := range list.Items {
		other.Items = append(other.Items, *list.Items[i].DeepCopyObject().(*Website))
	}
	return &other
}
